"""Object meshes and the masks cast from them, which the BOP layout and the pose transforms share."""
