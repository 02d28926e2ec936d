# What compiled wrappers in other packages use.

from spacecodec.wrappers._relay cimport Results, id_at, kind_at
