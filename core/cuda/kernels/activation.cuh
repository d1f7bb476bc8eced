// The activation that follows a product. ACTIVATION is a ty_activation.

// FAST is for results that are rounded to half precision.
template <bool FAST, class T> DEVICE T gelu_gate(T x)
{
    T inner = T(0.7978845608028654) * (x + T(0.044715) * x * x * x);
    if constexpr (FAST)
        return fast_div(1.0F, 1 + fast_exp(-2 * inner));
    else if constexpr (is_same<T, float>)
        return 1 / (1 + expf(-2 * inner));
    else
        return 1 / (1 + exp(-2 * inner));
}

template <bool FAST, class T> DEVICE T activate(T x)
{
    return ACTIVATION == 1 ? maximum(x, T(0)) : ACTIVATION == 2 ? x * gelu_gate<FAST>(x) : x;
}

// `gradient` times the activation's derivative at x.
template <bool FAST> DEVICE float times_slope(float gradient, float x)
{
    if (ACTIVATION != 2)
        return ACTIVATION == 1 && x <= 0 ? 0 : gradient;
    float gate = gelu_gate<FAST>(x);
    return gradient * (gate + 2 * x * gate * (1 - gate) * 0.7978845608028654F * (1 + 0.134145F * x * x));
}
