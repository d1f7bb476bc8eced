// The activation that follows a matmul. ACTIVATION is a ty_activation.

// FAST is for results that are rounded to half precision.
template <bool FAST, class T> DEVICE T gelu_gate(T x)
{
    T exponent = x * (T(-1.5957691216057308) - T(0.07135481627260025) * (x * x));
    if constexpr (FAST)
        return __fdividef(1, 1 + fast_exp(exponent));
    else if constexpr (is_same<T, float>)
        return 1 / (1 + expf(exponent));
    else
        return 1 / (1 + exp(exponent));
}

template <bool FAST, class T> DEVICE T activate(T x)
{
    return ACTIVATION == 1 ? maximum(x, T(0)) : ACTIVATION == 2 ? x * gelu_gate<FAST>(x) : x;
}

// `gradient` times the activation's derivative at x.
template <bool FAST> DEVICE float activation_grad(float gradient, float x)
{
    if (ACTIVATION != 2)
        return ACTIVATION == 1 && x <= 0 ? 0 : gradient;
    float gate = gelu_gate<FAST>(x);
    return gradient * (gate + x * (gate - gate * gate) * (1.5957691216F + 0.2140644488F * (x * x)));
}
