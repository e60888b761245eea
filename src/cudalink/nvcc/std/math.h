// Sources include C headers inside extern "C", where a template may not stand.
extern "C++" {
#include "cmath"
}
