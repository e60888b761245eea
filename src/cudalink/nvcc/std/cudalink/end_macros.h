#pragma nv_diagnostic pop
