# A stationary ALOHA, as `aloha_bringup.launch.py` of Interbotix/aloha (main) starts it.
# Not run on hardware. Check each topic with `chronos doctor`; docs/robot-file.md explains every key.
# Before a run, do what that project's teleoperation script does first: turn off the leaders' torque,
# and put the followers' grippers in `current_based_position` mode with a `current_limit` of 300.
# Without that limit a grasp overloads the gripper's motor.
version: 1

streams:
  cam_high: {type: image, topic: cam_high/camera/color/image_rect_raw}
  cam_left_wrist: {type: image, topic: cam_left_wrist/camera/color/image_rect_raw}
  cam_right_wrist: {type: image, topic: cam_right_wrist/camera/color/image_rect_raw}
  left_joints:
    type: joints
    topic: follower_left/joint_states
    # In the order of the driver's `joint_order`: its commands carry no names.
    names: &joints [waist, shoulder, elbow, forearm_roll, wrist_angle, wrist_rotate]
  left_gripper: {type: joints, topic: follower_left/joint_states, names: [gripper]}
  right_joints: {type: joints, topic: follower_right/joint_states, names: *joints}
  right_gripper: {type: joints, topic: follower_right/joint_states, names: [gripper]}

arms:
  left:
    action: joints
    state: left_joints
    controller: {preset: interbotix, name: follower_left}
    # The motor's angle. Compare both ends with your grippers: they differ between ALOHA versions.
    gripper: {state: left_gripper, command_index: 6, width_m: [0.62, 1.62], deadband_m: 0.01}
    commands: &left_leader {topic: leader_left/joint_states, type: sensor_msgs/msg/JointState}
    gripper_commands: &left_trigger
      topic: leader_left/joint_states
      type: sensor_msgs/msg/JointState
      scale: 1.132  # maps the leader's -0.055 to 0.83 onto `width_m`
      offset: 0.682
    operator:
      commands: *left_leader
      gripper_commands: *left_trigger
      mode: absolute
      max_age_s: 0.25
    limits: &limits
      joint_range_rad:  # the URDF's. Narrow them: there is no collision checking.
        waist: [-3.14, 3.14]
        shoulder: [-1.85, 1.25]
        elbow: [-1.76, 1.6]
        forearm_roll: [-3.14, 3.14]
        wrist_angle: [-1.86, 2.23]
        wrist_rotate: [-3.14, 3.14]
      speed_rad_per_s:
        {waist: 1.5, shoulder: 1.5, elbow: 1.5, forearm_roll: 3, wrist_angle: 3, wrist_rotate: 3}
      acceleration_rad_per_s2: 15
      distance_rad: {forearm_roll: 0.6, wrist_angle: 0.6, wrist_rotate: 0.6}
      following_rad: 0.1
  right:
    action: joints
    state: right_joints
    controller: {preset: interbotix, name: follower_right}
    gripper: {state: right_gripper, command_index: 6, width_m: [0.62, 1.62], deadband_m: 0.01}
    commands: &right_leader {topic: leader_right/joint_states, type: sensor_msgs/msg/JointState}
    gripper_commands: &right_trigger
      topic: leader_right/joint_states
      type: sensor_msgs/msg/JointState
      scale: 1.132
      offset: 0.682
    operator:
      commands: *right_leader
      gripper_commands: *right_trigger
      mode: absolute
      max_age_s: 0.25
    limits: *limits
