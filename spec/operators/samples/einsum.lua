local T = require("spec.support.sample")

return {
  einsum = {
    { "bij,bjk->bik", T(2, 3, 4), T(2, 4, 5) },
    { "bhqd, bhkd -> bhqk", T(2, 2, 3, 4), T(2, 2, 5, 4) },
    { "ij,jk", T(3, 4), T(4, 2) },
    { "ba", T(3, 4) },
    { "aB", T(3, 4) },
    { "ii", T(3, 3) },
    { "iji->ji", T(3, 2, 3) },
    { "iijj->j", T(2, 2, 3, 3) },
    { "i,j->ji", T(3), T(4) },
    { "i,i", T(3), T(3) },
    { ",i->i", T(), T(3) },
    { "ij,ij->j", T(3, 1), T(1, 4) },
    { "ijx,jky->ki", T(2, 3, 2), T(3, 4, 3) },
    { "...ij,...jk", T(2, 1, 3, 4), T(5, 4, 2) },
    { "i...->...", T(2, 3, 4) },
    { "...i->i", T(2, 3, 4) },
    { "bn,anm,bm->ba", { T(2, 5), T(3, 5, 4), T(2, 4) } },
  },
}
