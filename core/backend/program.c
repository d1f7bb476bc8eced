#include "backend/builder.h"
#include "base/hash.h"
#include "base/text.h"

#include <stdio.h>
#include <string.h>

const char *ty_opcode_name(int opcode)
{
    static const char *const others[] = {"constant", "load",    "at",      "convert",  "narrow",
                                         "detach",   "random",  "check",   "sum",      "prod",
                                         "amax",     "amin",    "store",   "put",      "put_add",
                                         "put_mul",  "put_max", "put_min", "store_sum"};
    _Static_assert(TY_COUNT(others) == TY_STORE_SUM + 1 - TY_ARITHMETIC_COUNT, "one name an opcode");
    return opcode < TY_ARITHMETIC_COUNT ? ty_primitives[opcode].name : others[opcode - TY_ARITHMETIC_COUNT];
}

static ty_table assertions = TY_TABLE_INIT;

int64_t ty_assertion(const char *message)
{
    int64_t number = (int64_t)(ty_hash(message, strlen(message), 0) >> 11);
    if (!ty_table_get(&assertions, &number, sizeof number))
        ty_table_put(&assertions, &number, sizeof number, strdup(message));
    return number;
}

static ty_phrase name_matrix(int64_t place)
{
    ty_phrase phrase = {"the matrix"};
    if (place >= 0)
        snprintf(phrase.text, sizeof phrase.text, "matrix %lld of the batch", (long long)place + ty_origin());
    return phrase;
}

ty_status ty_report_fault(ty_fault fault, int64_t value, int64_t limit)
{
    long long got = value;
    long long count = limit;
    int first = ty_origin();
    long long last = count - 1 + first;
    const char *hint = first == 1 && got == 0 ? "; counting starts at 1" : "";
    switch (fault) {
    case TY_FAULT_POSITION:
        return ty_fail(TY_ERR_INDEX, "position %lld is outside %d..%lld%s", got, first, last, hint);
    case TY_FAULT_LABEL:
        return ty_fail(TY_ERR_INDEX, "class label %lld is outside %d..%lld%s", got, first, last, hint);
    case TY_FAULT_ID: return ty_fail(TY_ERR_INDEX, "id %lld is outside %d..%lld%s", got, first, last, hint);
    case TY_FAULT_DIVISION: return ty_fail(TY_ERR_ARGUMENT, "integer division of %lld by zero", got);
    case TY_FAULT_WEIGHTS:
        return ty_fail(TY_ERR_ARGUMENT, "the weights hold NaN, an infinity or a negative number");
    case TY_FAULT_TOO_FEW:
        if (got == 0)
            return ty_fail(TY_ERR_ARGUMENT, "the weights are all zero");
        return ty_fail(TY_ERR_ARGUMENT,
                       "%lld draws without replacement need as many positive weights, not %lld", count, got);
    case TY_FAULT_PROBABILITY: return ty_fail(TY_ERR_ARGUMENT, "a probability is outside 0..1");
    case TY_FAULT_LENGTH: return ty_fail(TY_ERR_INDEX, "sequence length %lld is outside 1..%lld", got, count);
    case TY_FAULT_GROUP_END:
        return ty_fail(TY_ERR_INDEX,
                       "offs holds %lld, but the groups' ends must be in order and within 0..%lld", got,
                       count);
    case TY_FAULT_DERIVATIVE:
        return ty_fail(TY_ERR_GRADIENT,
                       "zeta has no derivative by its exponent, and igamma only one by its shape");
    case TY_FAULT_COUNT: return ty_fail(TY_ERR_INDEX, "the length %lld is outside 0..%lld", got, count);
    case TY_FAULT_OFFSET:
        return ty_fail(TY_ERR_INDEX, "offsets holds %lld, but must ascend from %d to at most %lld%s", got,
                       first, last, hint);
    case TY_FAULT_VARIANCE: return ty_fail(TY_ERR_ARGUMENT, "a variance is negative");
    case TY_FAULT_MISMATCH:
        return ty_fail(TY_ERR_SHAPE, "there are %lld places to fill, but %lld values", got, count);
    case TY_FAULT_ASSERTION: {
        const char *message = ty_table_get(&assertions, &value, sizeof value);
        return ty_fail(TY_ERR_ARGUMENT, "%s", message ? message : "a check failed");
    }
    case TY_FAULT_SINGULAR:
        return ty_fail(TY_ERR_ARGUMENT, "%s is singular: element %lld on its factor's diagonal is zero",
                       name_matrix(limit).text, got);
    case TY_FAULT_INDEFINITE:
        return ty_fail(TY_ERR_ARGUMENT,
                       "%s is not positive definite: Cholesky's factorisation fails at row %lld; if rounding "
                       "is the cause, add a little to the diagonal or use float64",
                       name_matrix(limit).text, got);
    case TY_FAULT_NOT_FINITE:
        return ty_fail(TY_ERR_ARGUMENT, "%s holds NaN or an infinity, so it cannot be decomposed",
                       name_matrix(limit).text);
    case TY_FAULT_UNCONVERGED:
        return ty_fail(TY_ERR_ARGUMENT, "the decomposition of %s did not converge; try float64",
                       name_matrix(limit).text);
    case TY_FAULT_PIVOT:
        return ty_fail(TY_ERR_INDEX, "the pivots of %s hold %lld where no factorisation would",
                       name_matrix(limit).text, got);
    case TY_FAULT_GAP:
        return ty_fail(TY_ERR_ARGUMENT,
                       "every window is zero at sample %lld, so it cannot be restored; use center = true, a "
                       "shorter hop_length or another window",
                       got);
    case TY_FAULT_PHASE:
        return ty_fail(
            TY_ERR_GRADIENT,
            "the loss depends on the phase of a complex eigenvector or singular vector of %s, which "
            "is arbitrary, so it has no gradient",
            name_matrix(limit).text);
    default: return ty_fail(TY_ERR_ARGUMENT, "got %lld where a negative number is not allowed", got);
    }
}
