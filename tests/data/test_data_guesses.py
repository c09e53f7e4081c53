"""What the loaders cannot be sure of is settled by the user, or said aloud."""

import shutil

import numpy as np
import pytest
from PIL import Image
from test_data_sources import SIZE, arrays, load_table, root  # noqa: F401

from keras_compnet.data import find_images, from_boxes, from_folder, read_boxes, read_image, resize_image

pytestmark = [pytest.mark.tensorflow, pytest.mark.filterwarnings("error::UserWarning")]

PHOTO = "bus/n 0.png"  # 30 by 20


@pytest.fixture
def folder(root):  # noqa: F811
    return root


def assert_is_the_box(data, folder):
    np.testing.assert_array_equal(arrays(data.all)[0], [resize_image(read_image(folder / PHOTO)[4:16, 2:12], SIZE)])


@pytest.mark.parametrize(
    ("header", "cells", "columns"),
    [
        ("xtl,ytl,xbr,ybr", "2,4,12,16", None),
        ("bbox_left,bbox_top,bbox_right,bbox_bottom", "2,4,12,16", None),
        ("min_x,max_x,min_y,max_y", "2,12,4,16", None),
        ("Width,Height,Roi.X1,Roi.Y1,Roi.X2,Roi.Y2", "30,20,2,4,12,16", None),
        ("box_w,box_h,img_w,img_h,x1,y1,x2,y2", "10,12,30,20,2,4,12,16", None),
        ("real_width,real_height,x1,y1,x2,y2", "1.8,1.5,2,4,12,16", None),
        ("place", "10x12+2+4", {"box_width,box_height,xmin,ymin": "place"}),
        ("x1 (px),y1 (px),x2 (px),y2 (px)", "2,4,12,16", None),
        ("xmin,ymin,xmax,ymax,width,height", "2,4,12,16,10,12", None),
        ("xmin,ymin,xmax,ymax,width,height", "2,4,12,16,7,99", {"width": None}),
        ("x,y,width,height", "2,4,10,12", {"xmin": "x", "ymin": "y", "box_width": "width", "box_height": "height"}),
        ("a,b,c,d", "7,10,10,16", {"x_center": "a", "y_center": "b", "box_width": "c", "ymax": "d"}),
        ("bounding_box", '"[2, 4, 10, 12]"', {"xmin,ymin,box_width,box_height": "Bounding box"}),
        ("shape", '"{""y1"":4,""x1"":2,""y2"":16,""x2"":12}"', {"ymin,xmin,ymax,xmax": "shape"}),
        ("from,to", "2 4,12 16", {"xmin,ymin": "from", "xmax,ymax": "to"}),
    ],
)
def test_a_box_under_any_names_gives_its_crop(folder, header, cells, columns):
    assert_is_the_box(load_table(folder, f"path,label,{header}\n{PHOTO},bus,{cells}", columns=columns), folder)
    assert read_boxes(folder / "labels.csv", columns=columns)[0].boxes.tolist() == [[2, 4, 12, 16]]


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("bounding_box", '"[2, 4, 12, 16]"'),
        ("place", "2-4-12-16"),
        ("Roi.X1,Roi.Y1,Roi.X2", "2,4,12"),
        ("Rahmen", "2 4 12 16"),
        ("outline", '"[(2, 4), (12, 4), (7, 16)]"'),
        ("bbox_left,bbox_top,bbox_width,bbox_height", "2,4,10,12"),
        ("links,oben,rechts,unten", "2,4,12,16"),
        ("from,to", "2 4,12 16"),
        ("u,v,width,height", "2,4,10,12"),
        ("a_x1,a_y1,a_x2,a_y2,b_x1,b_y1,b_x2,b_y2", "2,4,12,16,3,5,7,9"),
    ],
)
def test_what_may_be_a_box_is_not_passed_over(folder, header, cells):
    table = f"path,label,{header}\n{PHOTO},bus,{cells}"
    with pytest.raises((ValueError, UserWarning), match="box.*`columns`"):
        load_table(folder, table.replace("\n", "\n" + "none.png,empty\n" * 300))
    with pytest.raises((ValueError, UserWarning), match="box.*`columns`"):
        load_table(folder, table)
    whole = resize_image(read_image(folder / PHOTO), SIZE)
    np.testing.assert_array_equal(arrays(load_table(folder, table, columns={"box": None}).all)[0], [whole])


def test_ordinary_columns_are_no_box(folder):
    header = "id,file_name,category_id,width,height,bytes,year,votes,taken,address,wet,red,old,big"
    data = load_table(
        folder, f'{header}\n7,{PHOTO},3,30,20,1843,2024,"[3, 0, 1, 2, 0]",2024-03-01 12:30:05,10.0.0.17,0,1,1,0'
    )
    assert data.class_names == ["3"]
    assert load_table(folder, f"Art;Bild\nbus;{PHOTO}", columns={"path": "Bild", "label": "Art"}).class_names == ["bus"]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"xmni": "a"}, "Did you mean 'xmin'"),
        ({"xmin": "rihgt"}, "no column 'rihgt'. Did you mean 'right'"),
        ({"xmin": "a", "ymin": "right"}, "two of"),
        ({"xmin,ymin,xmax,ymax": "a"}, "line 2: Expected the numbers"),
        ({"label": "kind"}, "`path` and `kind`"),
        (["path"], "must map roles"),
    ],
)
def test_wrong_columns_are_explained(folder, columns, message):
    with pytest.raises(ValueError, match=message):
        load_table(folder, f"path,label,a,right\n{PHOTO},bus,2,4", columns=columns)


@pytest.mark.parametrize("box", ["5,4,5,16", "2,4,12,4", "0,0,0,0", "21,4,20,16"])
def test_a_box_without_area_is_one_broken_row(folder, box):
    table = f"path,label,x1,y1,x2,y2\n{PHOTO},bus,{box}\n{PHOTO},bus,2,4,12,16"
    with pytest.raises(ValueError, match="line 2: .*covers no pixel.*skip_broken"):
        load_table(folder, table)
    with pytest.warns(UserWarning, match="line 2"):
        assert_is_the_box(load_table(folder, table, skip_broken=True), folder)


def test_a_box_follows_the_size_that_it_was_drawn_on(folder):
    header = "path,label,width,height,xmin,ymin,xmax,ymax\n"
    with pytest.warns(UserWarning, match="boxes are scaled"):
        assert_is_the_box(load_table(folder, f"{header}{PHOTO},bus,90,60,6,12,36,48"), folder)
        other = header.replace("width,height", "frame_w,frame_h")
        assert_is_the_box(load_table(folder, f"{other}{PHOTO},bus,90,60,6,12,36,48"), folder)
        assert_is_the_box(from_boxes(folder / "labels.csv", image_size=SIZE, min_size=1), folder)
    with pytest.raises(ValueError, match="line 2: .*said to be 40x40, but is 30x20"):
        load_table(folder, f"{header}{PHOTO},bus,40,40,2,4,12,16")

    # Stored on its side, with the tag that turns it clockwise.
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(read_image(folder / PHOTO))).save(folder / "turned.png", exif=exif)
    assert_is_the_box(load_table(folder, f"{header}turned.png,bus,20,30,4,18,16,28"), folder)
    assert_is_the_box(load_table(folder, f"{header}turned.png,bus,30,20,2,4,12,16"), folder)


def lay_out(folder, *paths):
    for path in paths:
        (folder / "set" / path).mkdir(parents=True)
        shutil.copy(folder / PHOTO, folder / "set" / path)
    return folder / "set"


@pytest.mark.parametrize(
    "paths",
    [
        ["train/cat", "train/dog", "test"],
        ["training_set/cat", "training_set/dog", "test_set/cat", "test_set/dog"],
        ["seg_train/seg_train/cat", "seg_test/seg_test/cat", "seg_pred"],
        ["Train Data/cat", "Validation Data/dog"],
        ["train", "test1", "sample"],
        ["training_set/cat", "training_set/dog", "test"],
        ["TrainImages/cat", "valdata"],
    ],
)
def test_splits_are_not_classes(folder, paths):
    with pytest.raises(ValueError, match="holds splits, not classes"):
        from_folder(lay_out(folder, *paths))


@pytest.mark.parametrize(
    "paths",
    [
        ["fold1/cat", "fold1/dog", "fold2/cat", "fold2/dog"],
        ["train/cat", "train/dog", "unsorted"],
        ["images/cat", "images/dog"],
    ],
)
def test_folders_that_may_be_splits_are_questioned(folder, paths):
    with pytest.warns(UserWarning, match=r"holds only the folders \['cat', 'dog'\]"):
        names = from_folder(lay_out(folder, *paths), image_size=SIZE).class_names
    from_folder(folder / "set", image_size=SIZE, class_names=names)


def test_classes_may_have_depth_and_the_words_of_splits(folder):
    paths = ["bus/march", "bus/may", "test_tube", "train", "valve"]
    assert from_folder(lay_out(folder, *paths), image_size=SIZE).class_names == ["bus", *paths[2:]]


@pytest.mark.parametrize(
    "pair", [("bus", "bus "), ("1", "1.0"), ("7", "007"), ("red car", "Red_car"), ("a", "a\u200b")]
)
def test_one_class_in_two_spellings_is_refused(folder, pair):
    with pytest.raises(ValueError, match="look like one class"):
        from_folder(lay_out(folder, *pair))
    assert from_folder(folder / "set", image_size=SIZE, class_names=pair).class_names == list(pair)


def test_labels_that_differ_are_kept_apart(folder):
    labels = ["-1", "1", "1.1", "1.10", "10", "C", "C+", "C-"]
    assert load_table(folder, "path,label\n" + "".join(f"{PHOTO},{x}\n" for x in labels)).class_names == labels


def test_files_that_cannot_be_read_are_counted(folder):
    for name in ("a.CR3", "b.CR3", "c.jxl", "d.never_heard_of", "labels.json", "LICENSE"):
        (folder / "bus" / name).write_bytes(b"something")
    for read in (from_folder, find_images):
        with pytest.warns(UserWarning, match=r"4 file\(s\).*2 .CR3, 1 .jxl"):
            read(folder)
