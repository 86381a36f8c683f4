// A *route* sends one row to one expert, and gets a *place* among the products' tokens. An expert's places are
// neighbours and start at a multiple of 8. They are cut into tiles, each for one block of a product.
#include "common.glsl"

const uint MOST_EXPERTS = 1024;

struct Route {
    uint expert;
    float weight;
};

struct ExpertTile {
    uint expert, first_place, tokens;
};

READABLE(Routes, Route, 4);
READABLE(ExpertTiles, ExpertTile, 4);
