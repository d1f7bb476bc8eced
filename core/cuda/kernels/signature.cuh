// Follows a user's source, and has the compiler say what the kernel's parameters are. The user's macros are
// in force here, so every name has a prefix.
struct __half;
struct __nv_bfloat16;

// As ty_kernel_parameter.
struct tycho_parameter {
    int tycho_kind, tycho_bytes, tycho_access;
};

// A type that no dtype stands for has the kind '?', and its alignment in place of its size.
template <class tycho_T> constexpr tycho_parameter tycho_value = {'?', alignof(tycho_T)};
#define TYCHO_VALUE(type, kind, bytes) \
    template <> constexpr tycho_parameter tycho_value<type> = {kind, bytes};
TYCHO_VALUE(void, '?', 1)
TYCHO_VALUE(bool, 'b', 1)
TYCHO_VALUE(char, 'i', 1)
TYCHO_VALUE(signed char, 'i', 1)
TYCHO_VALUE(short, 'i', 2)
TYCHO_VALUE(int, 'i', 4)
TYCHO_VALUE(long, 'i', 8)
TYCHO_VALUE(long long, 'i', 8)
TYCHO_VALUE(unsigned char, 'u', 1)
TYCHO_VALUE(unsigned short, 'u', 2)
TYCHO_VALUE(unsigned, 'u', 4)
TYCHO_VALUE(unsigned long, 'u', 8)
TYCHO_VALUE(unsigned long long, 'u', 8)
TYCHO_VALUE(__half, 'h', 2)
TYCHO_VALUE(__nv_bfloat16, 'B', 2)
TYCHO_VALUE(float, 'f', 4)
TYCHO_VALUE(double, 'f', 8)

template <class tycho_T> constexpr tycho_parameter tycho_describe = tycho_value<tycho_T>;
#define TYCHO_POINTER(qualifiers, access) \
    template <class tycho_T> \
    constexpr tycho_parameter tycho_describe<qualifiers tycho_T *> = { \
        tycho_value<tycho_T>.tycho_kind, tycho_value<tycho_T>.tycho_bytes, access};
TYCHO_POINTER(, 'w')
TYCHO_POINTER(volatile, 'w')
TYCHO_POINTER(const, 'r')
TYCHO_POINTER(const volatile, 'r')

// The list ends with zeros.
template <class tycho_F> struct tycho_parameters;
template <class... tycho_T> struct tycho_parameters<void (*)(tycho_T...)> {
    tycho_parameter tycho_list[sizeof...(tycho_T) + 1] = {tycho_describe<tycho_T>...};
};

extern "C" {
__device__ tycho_parameters<decltype(&TYCHO_KERNEL)> tycho_signature;
}
