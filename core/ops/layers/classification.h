/* The parts of cross-entropy with labels, for one who takes the scores a few at a time. */
#ifndef TY_OPS_LAYERS_CLASSIFICATION_H
#define TY_OPS_LAYERS_CLASSIFICATION_H

#include "ops/layers/layers.h"

/* Each `arg` below has cross_entropy's arguments. */
enum { TY_SCORES, TY_TARGET, TY_CLASS_WEIGHT, TY_IGNORED, TY_REDUCTION, TY_SMOOTHING, TY_LABEL_ARGUMENTS };

/* A row of scores leaves behind its loss, and four numbers from which its gradient is
 *     exp(x - top) * factor - (the label's class ? pull : 0) - spread * weight.
 * They have the scores' rank, with size 1 along the classes. */
enum { TY_ROW_LOSS, TY_ROW_TOP, TY_ROW_FACTOR, TY_ROW_PULL, TY_ROW_SPREAD, TY_ROW_RESULTS };

/* Checks the arguments, and gives what the summed loss is divided by. It reads no score. */
ty_value ty_loss_divisor(const ty_value *arg);
/* Writes the results into `row`, or where that has NULL, into new tensors. */
void ty_score_rows(const ty_value *arg, ty_value divisor, ty_tensor **row);
ty_tensor *ty_reduce_losses(ty_tensor *losses, const ty_value *arg, ty_value divisor, ty_dtype dtype);
/* The gradient of scores for the classes from `first_class` on. `into` may be NULL, or the scores. */
ty_tensor *ty_scores_gradient(const ty_value *arg, int64_t first_class, ty_tensor *g, ty_tensor *const *row,
                              ty_tensor *into);

#endif
