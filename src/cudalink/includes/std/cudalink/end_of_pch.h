// NVRTC's list of headers shows this file where a PCH ends.
