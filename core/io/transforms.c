#include "io/transforms.h"

#include "io/staging.h"
#include "io/transform_steps.h"

#include <stdlib.h>
#include <string.h>

static const struct {
    const char *name;
    ty_transform_fn *apply;
} kinds[] = {
    {"Resize", ty_resize_step},
    {"RandomResizedCrop", ty_random_resized_crop_step},
    {"CenterCrop", ty_center_crop_step},
    {"RandomCrop", ty_random_crop_step},
    {"RandomFlip", ty_flip_step},
    {"Pad", ty_pad_step},
    {"ToTensor", ty_to_tensor_step},
    {"Normalize", ty_normalize_step},
    {"ColorJitter", ty_color_jitter_step},
    {"Cutout", ty_cutout_step},
};

ty_status ty_find_transform(const char *name, ty_transform *step)
{
    for (step->kind = 0; step->kind < TY_COUNT(kinds); step->kind++)
        if (!strcmp(kinds[step->kind].name, name))
            return TY_OK;
    return ty_fail(TY_ERR_ARGUMENT, "there is no transform %s", name);
}

ty_tensor *ty_draw_for_images(ty_device *device, int64_t images, int64_t columns, double low, double high)
{
    static ty_formula draw = {.name = "draw",
                              .inputs = "#state #place low high",
                              .outputs = "y",
                              .body = "y = low + (high - low) * uniform(state, place)"};
    const int64_t size[] = {images, columns, 1, 1};
    ty_tensor *drawn = ty_empty(device, TY_FLOAT32, size, 4);
    ty_draws draws = ty_draw(NULL, device, size, 4);
    return ty_evaluate(
        &draw,
        &(ty_evaluation){TY_INPUTS(draws.state, draws.position, low, high), TY_FLOAT32, .into = {drawn}},
        NULL);
}

static ty_status check_images(const ty_tensor *x)
{
    if ((x->rank != 3 && x->rank != 4) || ty_numel(x) == 0)
        return ty_fail(TY_ERR_SHAPE, "takes an image [C, H, W] or a batch [N, C, H, W], got %s",
                       ty_describe(x).text);
    if (x->dtype != TY_UINT8 && !ty_is_float(x->dtype))
        return ty_fail(TY_ERR_DTYPE, "takes uint8 or floats, got %s", ty_describe(x).text);
    return TY_OK;
}

static ty_tensor *apply(ty_transform_fn *fn, ty_tensor *x, const ty_transform *step)
{
    ty_thread *thread = ty_this_thread();
    const char *outer_name = thread->operator_name;
    ty_dtype outer_autocast = thread->modes.autocast;
    thread->operator_name = kinds[step->kind].name;
    thread->modes.autocast = TY_NO_DTYPE;
    if (ty_failure() || check_images(x))
        x = ty_placeholder();
    else if (x->rank == 4)
        x = fn(x, step);
    else
        x = TY_OP("select", fn(TY_OP("unsqueeze", x, 0), step), 0, 0);
    thread->modes.autocast = outer_autocast;
    thread->operator_name = outer_name;
    return x;
}

ty_tensor *ty_apply_transforms(ty_tensor *x, const ty_transform *steps, int count)
{
    int mark = ty_pool_mark();
    for (int i = 0; i < count; i++)
        x = ty_pool_keep(mark, apply(kinds[steps[i].kind].apply, x, &steps[i]));
    return x;
}

ty_tensor *ty_load_transformed(const char *path, int channels, const ty_transform *steps, int count)
{
    ty_image_request request = {path, channels, TY_UINT8};
    if (count == 0 || kinds[steps->kind].apply != ty_random_resized_crop_step)
        return ty_apply_transforms(ty_load_image(&request), steps, count);
    request.choose_part = ty_choose_crop;
    request.context = steps;
    return ty_apply_transforms(apply(ty_resize_crop, ty_load_image(&request), steps), steps + 1, count - 1);
}

static ty_tensor *new_batch(const ty_tensor *image, int64_t count, ty_device *destination)
{
    static const int64_t channels_first[] = {4, 3, 2, 1}, channels_last[] = {4, 1, 3, 2};
    bool interleaved = image->stride[0] == 1 && !ty_is_contiguous(&image->view);
    const int64_t size[] = {count, image->size[0], image->size[1], image->size[2]};
    return ty_staging_tensor(destination, image->dtype, size, 4,
                             interleaved ? channels_last : channels_first);
}

/* Makes the batch, in `result`, from its first image. */
static ty_status add_image(const ty_image_plan *plan, const char *path, int64_t slot, int64_t count,
                           ty_payload *result)
{
    ty_tensor *image = ty_load_transformed(path, plan->channels, plan->steps, plan->step_count);
    TY_TRY(ty_failure());
    if (slot == 0)
        TY_TRY(ty_payload_add(result, new_batch(image, count, plan->destination)));
    ty_tensor *place = TY_OP("select", result->tensors[0], 0, slot);
    TY_TRY(ty_failure());
    if (!ty_same_shape(&place->view, &image->view))
        return ty_fail(TY_ERR_SHAPE, "it is %s, but the batch's first image is %s; resize or crop them",
                       ty_describe(image).text, ty_describe(place).text);
    return ty_copy_elements(place, image);
}

static ty_status name_file_in_failure(const char *path)
{
    ty_status status = ty_failure();
    char reason[sizeof ty_this_thread()->message];
    memcpy(reason, ty_error_message(), sizeof reason);
    ty_clear_failure();
    if (status == TY_ERR_FILE) /* those name it already */
        return ty_fail(status, "data.Loader: %s", reason);
    return ty_fail(status, "data.Loader: %s: %s", path, reason);
}

static ty_status load_batch(const ty_payload *setup, void **own, const ty_payload *job, ty_payload *result)
{
    (void)own;
    const ty_image_plan *plan = (const void *)setup->bytes;
    int64_t first = strtoll(job->bytes, NULL, 10), count = 0;
    for (size_t i = 0; i < job->length; i++)
        count += job->bytes[i] == '\0';
    const char *path = job->bytes;
    for (int64_t slot = 0; slot < count && !ty_worker_is_stopping(); slot++) {
        path += strlen(path) + 1;
        ty_this_thread()->generator =
            (ty_generator){.seed = ty_sample_seed(plan->seed, plan->epoch, first + slot)};
        int mark = ty_pool_mark();
        ty_status status = add_image(plan, path, slot, count, result);
        ty_pool_drain(mark);
        if (status)
            return name_file_in_failure(path);
    }
    return TY_OK;
}

const ty_worker_kind ty_image_worker = {.work = load_batch};
