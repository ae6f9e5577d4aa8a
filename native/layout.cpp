// Reports where the compiler put every field of every mirrored struct.
#include "internal.h"

// One line each: "<struct> 0 <size>", and "<struct>.<field> <offset> <size>".
LLAMAPY_EXPORT const char * llamapy_layout() {
    static const std::string report = [] {
        std::string lines;
        const auto add = [&](const char * name, size_t offset, size_t size) {
            lines += std::string(name) + " " + std::to_string(offset) + " " + std::to_string(size) + "\n";
        };
#define STRUCT(name) add(#name, 0, sizeof(struct name));
#define FIELD(name, field) \
    add(#name "." #field, offsetof(struct name, field), sizeof(std::declval<struct name>().field));
#include "mirror.inc"
        return lines;
    }();
    return report.c_str();
}
