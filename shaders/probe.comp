#version 460
// Shows how a device computes. The grid is the cases / 64. See src/backend/vulkan/probe.rs.
#include "arithmetic.glsl"

layout(local_size_x = 64) in;

struct Case {
    float a, b, c;
    float fused, unfused, quotient, root, widened;
};

WRITABLE(Cases, Case, 4);

ARGUMENTS {
    Address cases;
    uint64_t count;
} args;

void main() {
    uint index = gl_GlobalInvocationID.x;
    if (index >= args.count) return;
    Case own = Cases(args.cases).at[index];
    own.fused = fma(own.a, own.b, own.c);
    own.unfused = own.a * own.b + own.c;
    own.quotient = divide(own.a, own.b);
    own.root = square_root(uintBitsToFloat(magnitude_bits(own.a)));
    own.widened = unpackHalf2x16(floatBitsToUint(own.c)).x;
    Cases(args.cases).at[index] = own;
}
