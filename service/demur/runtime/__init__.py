"""Running graphs: sessions, devices, the backbone and MC dropout."""
