module rate

go 1.24

require libengine v0.0.0

replace libengine => ../../go
