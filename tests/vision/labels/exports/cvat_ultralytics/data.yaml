val: val.txt
train: train.txt
names:
  0: pen
  1: cup
  2: ring
