// Marks a function that can be constexpr only from C++14.
#pragma once

#if __cplusplus >= 201402L
#define __CUDALINK_CONSTEXPR_14 constexpr
#else
#define __CUDALINK_CONSTEXPR_14 inline
#endif
