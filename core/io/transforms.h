/* Transforms of an image [C, H, W] or a batch [N, C, H, W], uint8 or floats in 0..1, on any device. Each
 * image of a batch gets its own random choices, from the thread's default generator. */
#ifndef TY_IO_TRANSFORMS_H
#define TY_IO_TRANSFORMS_H

#include "io/image.h"
#include "io/workers.h"

#define TY_MAX_TRANSFORM_ARGS 32

/* Plain data, so that a list of steps can be copied to any thread. */
typedef struct {
    int kind, count;
    double arg[TY_MAX_TRANSFORM_ARGS];
} ty_transform;

/* Sets step->kind. transform_steps.h has the names and their arguments, which the caller has checked. */
ty_status ty_find_transform(const char *name, ty_transform *step);
ty_tensor *ty_apply_transforms(ty_tensor *x, const ty_transform *steps, int count);
/* As ty_load_image and then ty_apply_transforms, but it does not decode what a first random crop leaves out.
 */
ty_tensor *ty_load_transformed(const char *path, int channels, const ty_transform *steps, int count);

/* The setup of workers that load batches of images. */
typedef struct {
    ty_device *destination;
    uint64_t seed;
    int64_t epoch;
    int channels, step_count;
    ty_transform steps[];
} ty_image_plan;

/* A job is the place in the epoch of the first image, in digits, then the paths, with zero bytes between. The
 * result is one tensor. */
extern const ty_worker_kind ty_image_worker;

#endif
