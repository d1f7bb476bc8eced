// Loads and stores of what will not be needed again soon. They leave their lines first in turn to be evicted.

template <int N, class T> DEVICE vector<T, N> load_passing(const T *address)
{
#ifdef __CUDA_ARCH__
    vector<T, N> loaded;
    unsigned *word = (unsigned *)&loaded;
    if constexpr (sizeof loaded == 16)
        asm volatile("ld.global.cs.v4.b32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(word[0]), "=r"(word[1]), "=r"(word[2]), "=r"(word[3])
                     : "l"(address)
                     : "memory");
    else if constexpr (sizeof loaded == 8)
        asm volatile("ld.global.cs.v2.b32 {%0, %1}, [%2];"
                     : "=r"(word[0]), "=r"(word[1])
                     : "l"(address)
                     : "memory");
    else
        loaded = load_vector<N>(address);
    return loaded;
#else
    return load_vector<N>(address);
#endif
}

template <int N, class T, class From> DEVICE void store_passing(T *address, const From (&values)[N])
{
    vector<T, N> packed = pack<T>(values);
#ifdef __CUDA_ARCH__
    unsigned *word = (unsigned *)&packed;
    if constexpr (sizeof packed == 16)
        asm volatile("st.global.cs.v4.b32 [%4], {%0, %1, %2, %3};" ::"r"(word[0]), "r"(word[1]), "r"(word[2]),
                     "r"(word[3]), "l"(address)
                     : "memory");
    else if constexpr (sizeof packed == 8)
        asm volatile("st.global.cs.v2.b32 [%2], {%0, %1};" ::"r"(word[0]), "r"(word[1]), "l"(address)
                     : "memory");
    else
#endif
        *(vector<T, N> *)address = packed;
}
