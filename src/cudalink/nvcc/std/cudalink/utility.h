// Not forwarded: move forward tuple_size tuple_element tuple_size_v tuple_element_t
#include "move.h"

namespace std {
// Where there are structured bindings, libcu++ declares these two in std itself.
#if __cplusplus < 201703L && _LIBCUDACXX_CUDA_API_VERSION < 3000000
using ::cuda::std::tuple_element;
using ::cuda::std::tuple_size;
#endif
template <size_t _Ip, class _Tp> using tuple_element_t = typename tuple_element<_Ip, _Tp>::type;
#if __cplusplus >= 201402L
template <class _Tp> constexpr size_t tuple_size_v = tuple_size<_Tp>::value;
#endif
}
