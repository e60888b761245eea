// The macros that follow replace any earlier ones in silence, as those of a system header do.
#pragma nv_diagnostic push
#pragma nv_diag_suppress 47
