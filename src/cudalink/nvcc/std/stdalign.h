#include "cstdalign"
