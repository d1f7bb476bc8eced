#include "compile/holdings.h"

#include "compile/backward.h"

void ty_each_held_tensor(const ty_recording *r, void (*visit)(void *context, ty_tensor *), void *context)
{
    for (int i = 0; i < r->arguments.count; i++)
        visit(context, r->arguments.at[i].tensor);
    for (int i = 0; i < r->guards.count; i++)
        visit(context, r->guards.at[i].tensor);
    for (int i = 0; i < r->gradients.count; i++)
        visit(context, r->gradients.at[i].owner);
    for (int i = 0; i < r->results.count; i++)
        visit(context, r->results.at[i].tensor);
    visit(context, r->anchor);
}

void ty_each_held_node(const ty_template *t, void (*visit)(void *context, ty_node *), void *context)
{
    for (int i = 0; i < t->inputs.count; i++)
        visit(context, t->inputs.at[i].edge.node);
}

ty_template *ty_template_of_recording(const ty_recording *r)
{
    return r->template;
}

ty_template *ty_template_of_node(const ty_node *node)
{
    return node->type == &ty_call_node ? *(ty_template *const *)node->payload : NULL;
}

int ty_template_references(const ty_template *t)
{
    return t->references;
}
