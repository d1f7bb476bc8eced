/* What a recording holds of the tape. A host's collector needs this to see cycles that run through one. */
#ifndef TY_COMPILE_HOLDINGS_H
#define TY_COMPILE_HOLDINGS_H

#include "compile/recording.h"

struct ty_template;

/* These call `visit` once for each reference. */
void ty_each_held_tensor(const ty_recording *recording, void (*visit)(void *context, ty_tensor *),
                         void *context);
void ty_each_held_node(const struct ty_template *template, void (*visit)(void *context, ty_node *),
                       void *context);

/* The template that each holds a reference to, or NULL. */
struct ty_template *ty_template_of_recording(const ty_recording *recording);
struct ty_template *ty_template_of_node(const ty_node *node);
int ty_template_references(const struct ty_template *template);

#endif
