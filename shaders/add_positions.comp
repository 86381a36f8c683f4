#version 460
// Adds an encoder's segment and position to each row. The grid is the rows.
#include "common.glsl"

layout(local_size_x = 128) in;

ARGUMENTS {
    Address residual;
    Address positions, segments;  // Both [row][columns].
    Address places;               // Each row's position and segment.
    uint columns, last_segment;
} args;

void main() {
    uvec2 place = WordPairs(args.places).at[BLOCK_INDEX.x];
    Floats position = Floats(row_at(args.positions, place.x, args.columns));
    Floats segment = Floats(row_at(args.segments, min(place.y, args.last_segment), args.columns));
    OutFloats row = OutFloats(row_at(args.residual, BLOCK_INDEX.x, padded(args.columns)));
    for (uint column = THREAD; column < args.columns; column += THREADS)
        row.at[column] = (row.at[column] + segment.at[column]) + position.at[column];
}
