#pragma once
#include "cudalink/host_macros.h"
