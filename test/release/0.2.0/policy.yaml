version: 1
rate_hz: 25.0
cameras:
  observation.images.camera:
    stream: camera
    crop: [12, 12, 48, 48]
    size: [32, 32]
inputs:
  observation.state: [x, y, z, qx, qy, qz, qw, gripper]
  observation.sensors.wrench: [wrench_0, wrench_1, wrench_2, wrench_3, wrench_4, 
      wrench_5]
actions: [x, y, z, qx, qy, qz, qw, gripper]
