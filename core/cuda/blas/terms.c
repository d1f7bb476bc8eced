#include "cuda/blas/terms.h"

#include "backend/matmul.h"
#include "cuda/blas/matmul.h"

/* Less than this is better added in an epilogue. */
enum { FEWEST_ROWS = 32, SHORTEST_TERM = 64 };

typedef struct {
    ty_operand a, b;
} term;

static bool follows(const ty_operand *x, const ty_operand *next, int dim)
{
    return next->storage == x->storage && next->offset == x->offset + x->size[dim] * x->stride[dim] &&
           next->stride[1] == x->stride[1] && next->stride[2] == x->stride[2] &&
           (x->stride[dim] != 1 || x->size[dim] + next->size[dim] <= x->stride[3 - dim]);
}

static int list_terms(const ty_task *task, term *terms)
{
    ty_operands further = ty_matmul_operands(task, TY_FURTHER_TERMS);
    int count = 1;
    terms[0] = (term){task->operand[TY_MATMUL_A], task->operand[TY_MATMUL_B]};
    for (int i = 0; i < further.count; i += 2)
        terms[count++] = (term){further.at[i], further.at[i + 1]};
    for (int pair = 0; pair < count * count; pair++) {
        term *first = &terms[pair / count], *next = &terms[pair % count];
        if (follows(&first->a, &next->a, 2) && follows(&first->b, &next->b, 1)) {
            first->a.size[2] = first->b.size[1] += next->b.size[1];
            *next = terms[--count];
            pair = -1;
        }
    }
    return count;
}

/* All but the first add to the result. */
static ty_task plain_matmul(const ty_task *task, const term *terms, int i, ty_operand *operand)
{
    ty_task plain = *task;
    for (int name = 0; name < TY_MATMUL_OPERANDS; name++)
        operand[name] = *ty_matmul_operand(task, name);
    operand[TY_MATMUL_A] = terms[i].a;
    operand[TY_MATMUL_B] = terms[i].b;
    if (i > 0) {
        operand[TY_MATMUL_BIAS] = ty_operand_of(NULL);
        operand[TY_MATMUL_ADDEND] = operand[TY_MATMUL_OUT];
        plain.as.matmul.beta = 1;
    }
    plain.operand = operand;
    plain.input_count = TY_MATMUL_INPUTS;
    plain.as.matmul.further_terms = 0;
    plain.as.matmul.read_only = 0;
    return plain;
}

bool ty_plain_terms_suit(const ty_task *task)
{
    const ty_matmul_parameters *how = &task->as.matmul;
    term terms[1 + TY_MOST_FURTHER_TERMS];
    ty_operand operand[TY_MATMUL_OPERANDS];
    /* A partial sum may overflow float16 where the sum in another order does not. */
    bool suits = !how->prologue && !how->epilogue && task->operand[TY_MATMUL_A].dtype == TY_BFLOAT16 &&
                 task->operand[TY_MATMUL_A].size[1] >= FEWEST_ROWS;
    for (int i = 0; i < how->further_terms; i++)
        suits &= how->term_scale[i] == 1;
    for (int i = 0, count = list_terms(task, terms); suits && i < count; i++) {
        ty_task plain = plain_matmul(task, terms, i, operand);
        suits = terms[i].a.size[2] >= SHORTEST_TERM && ty_is_plain_matmul(&plain) &&
                ty_cuda_matmul_supports(&plain);
    }
    return suits;
}

int ty_plain_term_count(const ty_task *task)
{
    term terms[1 + TY_MOST_FURTHER_TERMS];
    return list_terms(task, terms);
}

ty_status ty_run_plain_terms(const ty_task *task, ty_execution *execution)
{
    term terms[1 + TY_MOST_FURTHER_TERMS];
    ty_operand operand[TY_MATMUL_OPERANDS];
    for (int i = 0, count = list_terms(task, terms); i < count; i++) {
        ty_task plain = plain_matmul(task, terms, i, operand);
        TY_TRY(ty_cuda_matmul(&plain, execution));
    }
    return TY_OK;
}
