module libengine

go 1.24
