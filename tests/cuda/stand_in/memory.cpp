#include "memory.h"

#include <sys/mman.h>

#include <cstring>

#include "executor.h"

namespace stand_in {

constexpr size_t PAGE = 4096, GUARD = 1 << 20, ALIGNMENT = 256;

static size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

size_t Memory::taken_bytes(size_t bytes) { return round_up(bytes, bytes > 1 << 20 ? 2 << 20 : 512); }

uintptr_t Memory::allocate(size_t bytes) {
    size_t page_bytes = round_up(bytes, PAGE);
    void *mapping = mmap(nullptr, page_bytes + 2 * GUARD, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED) return 0;
    char *pages = static_cast<char *>(mapping) + GUARD;
    if (mprotect(pages, page_bytes, PROT_READ | PROT_WRITE)) {
        munmap(mapping, page_bytes + 2 * GUARD);
        return 0;
    }
    memset(pages, 0xff, page_bytes);
    if (on_device) mprotect(pages, page_bytes, PROT_NONE);
    uintptr_t address = uintptr_t(pages) + page_bytes - round_up(bytes, ALIGNMENT);
    allocations[address] = {pages, page_bytes, bytes};
    return address;
}

void Memory::release(uintptr_t address) {
    auto found = allocations.find(address);
    if (found == allocations.end()) violation("freeing %#zx, which is not allocated", address);
    munmap(found->second.pages - GUARD, found->second.page_bytes + 2 * GUARD);
    allocations.erase(found);
}

void Memory::release_all() {
    while (!allocations.empty()) release(allocations.begin()->first);
}

bool Memory::holds(uintptr_t address, size_t bytes) const {
    auto after = allocations.upper_bound(address);
    if (after == allocations.begin()) return false;
    auto &[start, allocation] = *--after;
    return address + bytes <= start + allocation.bytes;
}

void Memory::set_accessible(bool accessible) const {
    for (auto &[start, allocation] : allocations) {
        mprotect(allocation.pages, allocation.page_bytes, accessible ? PROT_READ | PROT_WRITE : PROT_NONE);
    }
}

size_t Memory::used_bytes() const {
    size_t total = 0;
    for (auto &[start, allocation] : allocations) total += taken_bytes(allocation.bytes);
    return total;
}

}  // namespace stand_in
