local T = require("spec.support.sample")

return {
  triplet_margin_loss = {
    { T(5, 3), T(5, 3), T(5, 3) },
    { T(5, 3), T(5, 3), T(1, 3), 2, 1, swap = true, reduction = "none" },
  },
  cosine_embedding_loss = {
    { T(4, 3), T(4, 3), T.constant(T.of({ 1, -1, -1, 1 })), -0.5 },
    { T(3), T(3), T.of(1, "int64"), reduction = "none" },
  },
  multi_margin_loss = {
    { T(3, 4), T.positions(4, 3) },
    { T(3, 4), T.positions(4, 3), 2, 0.5, T.constant(T.positive(4)), reduction = "none" },
    { T(4), T.positions(4), reduction = "none" },
    empty = false,
  },
  multilabel_margin_loss = {
    { T(3, 4), T.of({ { 2, 4, -1, 1 }, { -1, 1, 1, 1 }, { 3, 1, 3, 2 } }, "int64") },
    { T(3), T.of({ 2, -1, 1 }, "int64"), reduction = "none" },
    torch = "F.multilabel_margin_loss(a, b - (b > 0).long(), **options)",
  },
}
