"""What method authors import: `Adapter`, normalization, parameters and functional parts."""
