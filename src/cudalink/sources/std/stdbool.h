#include "cstdbool"
