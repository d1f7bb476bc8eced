#include "cuda/passes/passes.h"

const ty_pass ty_cuda_passes[] = {
    {TY_AS_RECORDED, ty_restate_convolutions}, {TY_BEFORE_FUSION, ty_restate_pools},
    {TY_BEFORE_FUSION, ty_fold_appending},     {TY_BEFORE_FUSION, ty_restate_matmuls},
    {TY_BEFORE_FUSION, ty_join_matvecs},       {TY_AFTER_FUSION, ty_separate_transposes},
    {TY_AFTER_FUSION, ty_fold_prologues},      {TY_AFTER_FUSION, ty_fold_column_sums},
    {TY_AFTER_FUSION, ty_fold_statistics},     {TY_AFTER_EPILOGUES, ty_pack_masks},
    {TY_AFTER_EPILOGUES, ty_batch_loops},      {TY_AFTER_EPILOGUES, ty_join_siblings},
    {TY_AFTER_EPILOGUES, ty_gather_late_sums}, {TY_ONCE_FINAL, ty_mark_read_only},
    {TY_ONCE_FINAL, ty_mark_passing},          {0},
};
