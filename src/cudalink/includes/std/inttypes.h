#include "cinttypes"
