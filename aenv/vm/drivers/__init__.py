"""The two VMMs behind one interface, which `base` states."""
