"""Digits in idx files, folders of photographs and ImageNet's class names."""
