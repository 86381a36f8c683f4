// A *route* sends one row to one expert. Each gets a *place* in a tile of 8 that all go to the same expert.
#pragma once
#include "input.cuh"

struct Route {
    u32 expert;
    float weight;
};

struct ExpertTile {
    u32 expert, tokens;
};
