# A six-joint arm under a forward position controller.
# Not run on hardware. Check each topic with `chronos doctor`; docs/robot-file.md explains every key.
version: 1

streams:
  camera:
    type: compressed_image
    topic: camera/image_raw/compressed
  joints:
    type: joints
    topic: joint_states
    # In the order of the controller's `joints` parameter: its commands carry no names.
    names: [shoulder_pan_joint, shoulder_lift_joint, elbow_joint,
            wrist_1_joint, wrist_2_joint, wrist_3_joint]

arms:
  arm:
    action: joints
    state: joints
    labels: measured  # demonstrations by hand-guiding have no commands
    controller:
      preset: forward_position  # or joint_trajectory
      name: forward_position_controller
      actuation_lag_s: 0.05  # measure it with `chronos calibrate actuation`
    limits:
      joint_range_rad:  # measure your own: there is no collision checking
        shoulder_pan_joint: [-0.8, 0.8]
        shoulder_lift_joint: [-2.0, -1.0]
        elbow_joint: [1.0, 2.0]
        wrist_1_joint: [-2.2, -1.0]
        wrist_2_joint: [-2.0, -1.2]
        wrist_3_joint: [-0.8, 0.8]
      speed_rad_per_s: 0.3  # for the first runs
