index_first_axis = None
pad_input = None
rearrange = None
unpad_input = None
