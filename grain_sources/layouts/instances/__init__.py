"""Layouts of photos with annotated objects: COCO, YOLO and Pascal VOC."""
