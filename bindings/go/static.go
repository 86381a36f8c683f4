package libengine

// #include <libengine.h>
// #ifdef __linux__
// #include <link.h>
// #include <sys/auxv.h>
// // A program is static if it names no dynamic loader.
// static int is_static(void) {
//     const ElfW(Phdr) *headers = (const void *)getauxval(AT_PHDR);
//     for (unsigned long i = 0; i < getauxval(AT_PHNUM); i++)
//         if (headers[i].p_type == PT_INTERP) return 0;
//     return 1;
// }
// #else
// static int is_static(void) { return 0; }
// #endif
import "C"

// checkDriversCanLoad refuses a static program, where a GPU's driver would bring in a second C library, and crash.
func checkDriversCanLoad() error {
	if C.is_static() != 0 {
		return &Error{ErrUnsupported, "a statically linked program cannot load a GPU's driver; use the CPU"}
	}
	return nil
}

// avoidDrivers keeps a static program on the CPU.
func avoidDrivers(raw *C.EngineOptions, in *inputs) {
	err := checkDriversCanLoad()
	if err == nil {
		return
	}
	if raw.device == C.ENGINE_DEVICE_AUTO {
		raw.device = C.ENGINE_DEVICE_CPU
	}
	if raw.device != C.ENGINE_DEVICE_CPU {
		in.fail(err)
	}
}
