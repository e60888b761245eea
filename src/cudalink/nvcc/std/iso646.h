// In C++ these are keywords.
