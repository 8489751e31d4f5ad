"""Where Pillow reads a format otherwise than a viewer would."""
