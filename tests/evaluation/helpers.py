from tests.helpers import make_test_image


def write_dataset(root, *class_directories, image_count=1):
    """Write `image_count` distinct images into each of `class_directories`, and return `root`."""
    for class_index, directory in enumerate(class_directories):
        (root / directory).mkdir(parents=True)
        for index in range(image_count):
            make_test_image(100 * class_index + index).save(root / directory / f"{index}.png")
    return root
