// Windows gives `main` its arguments in the system's code page. This hands an example its model's path in UTF-8.
#include <windows.h>

int utf8_main(int argc, char **argv);

int wmain(int argc, wchar_t **argv) {
    char path[4096];
    if (argc != 2 || !WideCharToMultiByte(CP_UTF8, 0, argv[1], -1, path, sizeof path, NULL, NULL)) return 2;
    return utf8_main(2, (char *[]){"example", path, NULL});
}
