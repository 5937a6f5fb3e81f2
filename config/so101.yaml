# An SO-101 follower and its leader, with the names of legalaspro/so101-ros-physical-ai.
# Not run on hardware. Check each topic with `chronos doctor`; docs/robot-file.md explains every key.
# Do not start that project's teleoperation node: `chronos take-over` follows the leader.
version: 1

streams:
  wrist:
    type: compressed_image
    topic: follower/image_raw/compressed
  overhead:
    type: compressed_image
    topic: static_camera/image_raw/compressed
  joints:
    type: joints
    topic: follower/joint_states
    names: [shoulder_pan, shoulder_lift, elbow_flex, wrist_flex, wrist_roll]
  gripper:
    type: joints
    topic: follower/joint_states
    names: [gripper]

arms:
  arm:
    action: joints
    state: joints
    controller:
      preset: forward_position
      name: follower/forward_controller
      rate_hz: 100
    gripper:
      state: gripper
      command_index: 5  # the sixth number of the controller's array
      width_m: [-0.17, 1.74]  # in radians, as its stream
      deadband_m: 0.01
    operator:
      commands: {topic: leader/joint_states, type: sensor_msgs/msg/JointState}
      mode: absolute
      max_age_s: 0.25
    limits:
      joint_range_rad:  # the URDF's. Narrow them: there is no collision checking.
        shoulder_pan: [-1.91, 1.91]
        shoulder_lift: [-1.74, 1.74]
        elbow_flex: [-1.69, 1.69]
        wrist_flex: [-1.65, 1.65]
        wrist_roll: [-2.74, 2.84]
      speed_rad_per_s: 2.5  # to keep up with a hand on the leader
      acceleration_rad_per_s2: 20
      distance_rad: 0.5
      following_rad: 0.15  # the servos sag under load
