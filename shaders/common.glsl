// What every shader starts with: its extensions, its float modes, and access to memory by address.
//
// Arguments mirror src/backend/gpu/args.rs. Addresses are 64-bit integers, and 0 is null. The build marks every float
// operation as `precise`, so only `fma` fuses. A loop with a barrier has no `continue`, after which threads need not
// come together again.
#ifndef COMMON
#define COMMON
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_integer_dot_product : require
#extension GL_EXT_scalar_block_layout : require
#extension GL_EXT_shader_explicit_arithmetic_types : require
#extension GL_EXT_spirv_intrinsics : require
#extension GL_EXT_shader_subgroup_extended_types_int64 : require
#extension GL_KHR_shader_subgroup_arithmetic : require
#extension GL_KHR_shader_subgroup_shuffle : require

// For 32-bit floats: keep subnormals; keep signed zeros, infinities and NaNs; and round to nearest even. The host takes
// out those that a device lacks.
spirv_execution_mode(capabilities = [4464], 4459, 32);
spirv_execution_mode(capabilities = [4466], 4461, 32);
spirv_execution_mode(capabilities = [4467], 4462, 32);

#define Address uint64_t
#define ARGUMENTS layout(scalar, binding = 0) uniform Arguments
#define THREAD gl_LocalInvocationIndex
#define THREADS gl_WorkGroupSize.x
#define BLOCK_INDEX gl_WorkGroupID

// `Name(address).at[index]` reads memory that nothing writes while the shader runs.
#define READABLE(Name, Type, alignment)                                                                                \
    layout(buffer_reference, scalar, buffer_reference_align = alignment) restrict readonly buffer Name { Type at[]; }
#define WRITABLE(Name, Type, alignment)                                                                                \
    layout(buffer_reference, scalar, buffer_reference_align = alignment) buffer Name { Type at[]; }

READABLE(Bytes, uint8_t, 1);
READABLE(Halves, uint16_t, 2);
READABLE(Words, uint, 4);
READABLE(WordPairs, uvec2, 8);
READABLE(WordQuads, uvec4, 16);
READABLE(Floats, float, 4);
READABLE(FloatQuads, vec4, 16);
READABLE(Addresses, Address, 8);
WRITABLE(OutBytes, uint8_t, 1);
WRITABLE(OutHalves, uint16_t, 2);
WRITABLE(OutWords, uint, 4);
WRITABLE(OutWordQuads, uvec4, 16);
WRITABLE(OutFloats, float, 4);

// Columns that share a scale, and those at which a product's sum starts again.
const uint BLOCK = 32, GROUP = 256, GROUP_BLOCKS = GROUP / BLOCK;
const uint EACH_BYTE = 0x01010101u;

uint divide_up(uint value, uint divisor) { return (value + divisor - 1) / divisor; }
// Rows of floats are followed by zeros up to this length.
uint padded(uint columns) { return divide_up(columns, BLOCK) * BLOCK; }
// Where a row starts, among rows of `stride` floats.
Address row_at(Address rows, uint row, uint stride) { return rows + uint64_t(row) * (stride * 4); }

int dot_bytes(uint a, uint b, int sum) { return sum + dotPacked4x8EXT(int(a), int(b)); }
int dot_pairs(uint a, uint b, int sum) { return sum + dotEXT(unpack16(int(a)), unpack16(int(b))); }
uint pair_of(int low, int high) { return uint(low) & 0xffffu | uint(high) << 16; }
#endif
