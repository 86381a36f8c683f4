//! What libengine is tested with.
