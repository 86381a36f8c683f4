#version 460
// Gives each route a place, and cuts the places into tiles. A result does not depend on its place. It is one block.
#include "experts.glsl"
#include "input.glsl"

layout(local_size_x = 256) in;
WRITABLE(OutTiles, ExpertTile, 4);

ARGUMENTS {
    Address routes, places;
    Address tiles;  // Spare ones get no tokens.
    uint route_count, tile_count, experts, tile_tokens;
} args;

shared uint counts[MOST_EXPERTS], first_places[MOST_EXPERTS], used_tiles;

void lay_out_tiles(uint expert) {
    uint place = 0, tile = 0, count = counts[expert];
    int size_bits = findMSB(args.tile_tokens);
    for (uint other = 0; other < expert; other++) {
        place += divide_up(counts[other], TILE) * TILE;
        tile += (counts[other] + args.tile_tokens - 1) >> size_bits;
    }
    first_places[expert] = place;
    for (uint done = 0; done < count; done += args.tile_tokens, tile++)
        OutTiles(args.tiles).at[tile] = ExpertTile(expert, place + done, min(count - done, args.tile_tokens));
    if (expert + 1 == args.experts) used_tiles = tile;
}

void main() {
    OutWords places = OutWords(args.places);
    for (uint expert = THREAD; expert < args.experts; expert += THREADS) counts[expert] = 0;
    barrier();  // The counts are cleared.
    for (uint route = THREAD; route < args.route_count; route += THREADS)
        places.at[route] = atomicAdd(counts[Routes(args.routes).at[route].expert], 1);
    barrier();  // The routes are counted.
    for (uint expert = THREAD; expert < args.experts; expert += THREADS) lay_out_tiles(expert);
    barrier();  // The tiles are laid out.
    for (uint tile = used_tiles + THREAD; tile < args.tile_count; tile += THREADS)
        OutTiles(args.tiles).at[tile] = ExpertTile(0, 0, 0);
    for (uint route = THREAD; route < args.route_count; route += THREADS)
        places.at[route] += first_places[Routes(args.routes).at[route].expert];
}
