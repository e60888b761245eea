#include "cstdarg"
