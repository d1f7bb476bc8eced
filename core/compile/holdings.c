#include "compile/holdings.h"

#include "compile/parts.h"

void ty_each_held_tensor(const ty_recording *r, void (*visit)(void *context, ty_tensor *), void *context)
{
    for (int i = 0; i < r->arguments.count; i++)
        visit(context, r->arguments.at[i].tensor);
    for (int i = 0; i < r->guards.count; i++)
        visit(context, r->guards.at[i].tensor);
    for (int i = 0; i < r->gradients.count; i++)
        visit(context, r->gradients.at[i].owner);
}
